"""coview's main job on other engines: repartition by user, filter, cut sessions, count in persistent state.

They keep only each user's open session, and each co-viewed pair once, under a key of its own. That is the
least that gives the same counts: it handles no late events or heavy users, and cannot rank a stream's row.
"""
