"""Long rows as several windows."""
