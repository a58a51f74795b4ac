"""Images in a request, from their bytes to tiles in a prompt. Only a model that sees imports what needs Pillow."""
