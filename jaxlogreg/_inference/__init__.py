"""`summarize`: standard errors, intervals and measures of fit."""
