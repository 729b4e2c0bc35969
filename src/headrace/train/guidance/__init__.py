"""What another model makes of the data: DPO's reference, or a teacher. It is computed once, and cached."""
