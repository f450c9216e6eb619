"""Does a change of the code change any output?"""
