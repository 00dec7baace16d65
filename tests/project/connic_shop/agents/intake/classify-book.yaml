version: "1.0"
name: classify-book
description: "Names a book's genre"
system_prompt: "Classify the book."
output_schema: book-class
