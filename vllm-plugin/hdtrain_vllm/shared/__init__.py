"""Links to the files that the trainer and the export use too. A wheel holds copies."""
