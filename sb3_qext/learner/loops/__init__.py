"""The loops of online and offline learning, and the parts that act and store in them."""
