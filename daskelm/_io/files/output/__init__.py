"""Writing predictions and converted stores."""
