"""What converters write layers with. Promotion, broadcasting and constants are handled here."""
