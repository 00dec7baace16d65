version: "1.0"
tests:
  - name: finds_a_book
    payload: '{"card": "ana", "chat_id": 1, "text": "Do you have B-1?"}'
    mocks: catalogue
