"""The objective: its coordinates, its penalties, and the queries that sum it over rows."""
