"""Every record on a topic. The files in schemas/ are generated from these types."""
