"""What is drawn where: tables become tracks and shapes, once for every trace format."""
