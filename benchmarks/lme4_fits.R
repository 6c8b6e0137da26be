# lme4's fits of some tables: Rscript lme4_fits.R JOBS.json RESULTS.json
#
# Each job has the path of a CSV file, a family and a formula. Each result has the coefficients'
# names, estimates and standard errors, and the fit's seconds.

suppressMessages(library(lme4))

fit_of <- function(job) {
  table <- read.csv(job$path, stringsAsFactors = TRUE)
  formula <- as.formula(job$formula)
  if (job$family == "normal") {
    return(lmer(formula, table))
  }
  # lme4 has quadrature for one random intercept alone, and otherwise Laplace's approximation.
  bars <- findbars(formula)
  nodes <- if (length(bars) == 1 && identical(bars[[1]][[2]], 1)) 25 else 1
  family <- if (job$family == "poisson") poisson() else binomial()
  glmer(formula, table, family, nAGQ = nodes)
}

result_of <- function(job) {
  time <- system.time(table <- coef(summary(suppressMessages(suppressWarnings(fit_of(job))))))
  list(names = rownames(table), estimates = table[, 1], errors = table[, 2], seconds = time[[3]])
}

paths <- commandArgs(trailingOnly = TRUE)
jsonlite::write_json(lapply(jsonlite::read_json(paths[1]), result_of), paths[2], digits = NA)
