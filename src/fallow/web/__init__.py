"""The portal over HTTP: who is asking, the routes, and their pages. `portal` decides what each viewer gets."""
