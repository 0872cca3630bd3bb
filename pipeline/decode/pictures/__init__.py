"""From a decoded frame to the RGB picture that a model sees."""
