from evalmill.cli.launch import continuing_command

command = continuing_command("rejudge", "Judge a run's stored answers by other checks or another judge.")
