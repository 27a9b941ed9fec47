"""The controller: one view of the whole fleet, and the only judge of gangs."""
