"""What operators can ask of a daemon, in a folder for each feature.

The modules at this level are shared by all of them: the admin API (`api`, `protocol`, `messages`), calls
on many nodes (`fanout`), and the daemon's own health and metrics. `operations` puts the features together.
"""
