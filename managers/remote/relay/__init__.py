"""The program that is sent to the far end of a login.

Login nodes have old system Pythons, so these modules run on 3.6 and import only the standard library and each other.
That is why their annotations are quoted.
"""
