"""What both frameworks need of a request: its life cycle, the health URLs and read-your-writes."""
