"""`breakeven analyze`: what caching would do for some traffic, before anything is deployed."""
