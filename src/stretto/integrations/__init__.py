"""Other programs' ways into and out of Stretto."""
