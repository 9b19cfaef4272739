"""From what was found to a verdict, and the likely mistake in words."""
