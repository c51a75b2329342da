"""What Winnow does across a sampling pass, for any pipeline: the schedule, routing, plans and the record."""
