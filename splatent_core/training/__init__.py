"""Training a grid refiner."""
