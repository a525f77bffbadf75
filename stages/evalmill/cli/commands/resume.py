from evalmill.cli.launch import continuing_command

command = continuing_command("resume", "Finish a run and retry its errors.")
