"""The rules: each goes from a call, and the error if there is one, to a finding."""
