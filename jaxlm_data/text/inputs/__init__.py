"""From the files or objects that a user gives to numbered records: strings or dicts of fields."""
