"""Recording a trial's model traffic, and answering from it."""
