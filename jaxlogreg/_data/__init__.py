"""Arrays, frames, formulas and streams in; a source and a coding out. `reading` is the way in."""
