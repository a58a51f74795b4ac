"""Before anything loads: finding or building the files, checking them, and planning memory."""
