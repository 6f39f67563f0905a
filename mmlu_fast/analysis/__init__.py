"""What a Result says beyond its accuracy. Nothing here loads a model or imports torch."""
