"""The objective: what each row contributes, and the coordinates it is solved in."""
