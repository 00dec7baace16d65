def mock_books_find_book(tool_name, params, context):
    return {"title": "Emma"}
