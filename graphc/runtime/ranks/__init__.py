"""This process as one rank of a job: its group, its links to the others, and how the job ends."""
