target_sources(history PRIVATE bisect.cc checkout.cc drift_criterion.cc finding_criterion.cc relocation.cc workspace.cc)
