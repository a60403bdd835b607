"""The processes of a job: how they meet, the mesh that they form, and their small messages."""
