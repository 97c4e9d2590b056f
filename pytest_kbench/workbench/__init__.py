"""An import path that the first release published."""
