"""Who is where: tracks, and the decisions that start, follow, join and end them."""
