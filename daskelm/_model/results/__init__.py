"""What validation rows tell of a model: metrics, calibration, intervals and importance."""
