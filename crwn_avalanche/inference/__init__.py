"""Using a trained model: routing, transfer and prediction."""
