"""Images in a request, from their bytes to tiles in a prompt. Only vision models import this, and so Pillow."""
