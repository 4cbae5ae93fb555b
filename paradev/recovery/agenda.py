from paradev.collectives.membership.agenda import Action, Agenda, LoopOptions  # noqa # SHIM

Task, Terms = Action, LoopOptions  # SHIM
