"""The stages at which a model that post-processes its weights can be forked."""
