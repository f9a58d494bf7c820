"""From a schema's graph to the forms that each value may take."""
