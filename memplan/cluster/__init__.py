"""The processes of a cluster: finding them, starting them, and noticing when one is lost. No TensorFlow."""
