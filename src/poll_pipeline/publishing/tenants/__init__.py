"""How verdicts and stacks reach a user whose only right is the role `view` or `edit` in the pod's namespace."""
