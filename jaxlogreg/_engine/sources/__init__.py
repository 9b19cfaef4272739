"""Sources: each answers queries about its rows, wherever they are kept."""
