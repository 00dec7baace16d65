BOOKS = {"B-1": {"title": "Emma", "supplier_code": "S-77"}}
PICTURE = b"\x89PNG\r\n\x1a\n a cover"
