# Their frameworks can't be installed beside the others, so `.ci/frameworks` runs them.
collect_ignore = ["apart"]
