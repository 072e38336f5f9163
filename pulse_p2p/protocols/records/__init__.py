"""What is signed, stored and passed around: records, invites and addresses."""
