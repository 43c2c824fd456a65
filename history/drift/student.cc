#include "history/drift/student.h"

#include <boost/math/distributions/students_t.hpp>

namespace attnfuzz {

double CriticalT(double degrees_of_freedom, double chance) {
  namespace math = boost::math;
  using Plain = math::policies::policy<math::policies::promote_double<false>>;
  return -math::quantile(math::students_t_distribution<double, Plain>(degrees_of_freedom), chance / 2);
}

}  // namespace attnfuzz
