"""Tells what a model file is from its content, and refuses bad ones. TensorFlow is never imported."""
