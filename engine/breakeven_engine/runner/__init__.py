"""Turns the scheduler's plans into tensors and runs them on the device."""
