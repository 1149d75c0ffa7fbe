import lit.formats

config = globals()["config"]  # lit puts it there
config.suffixes, config.test_format = [".tile"], lit.formats.ShTest()
